"""Drawing MuJoCo models, and the tasks of the dm_control suite."""

"""robosuite's Door and Lift."""

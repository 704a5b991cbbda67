"""The names of the shipped tasks, which are listed without loading PyTorch or MuJoCo."""

# A test compares these with dm_control's own list.
DMC_DOMAINS = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "finger": "spin turn_easy turn_hard",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "lqr": "lqr_2_1 lqr_6_2",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}

TASK_NAMES = [
    f"{domain}-{task}".replace("_", "-").lower()
    for domain, tasks in DMC_DOMAINS.items()
    for task in tasks.split()
] + ["robosuite-door", "robosuite-lift", "robodesk-tv", "toy-dot"]

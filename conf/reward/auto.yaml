# code, math or exact, by the kind of each task.
name: auto

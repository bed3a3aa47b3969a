"""What npujax replaces in torch. `table` lists all of it."""

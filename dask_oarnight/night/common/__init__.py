"""What each process of a job starts from: the plan, its surroundings, its log and its signals."""

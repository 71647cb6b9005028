"""What a program calls: workload files, recording, and running the program. Imports no torch."""

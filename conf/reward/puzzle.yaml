# Checks a Countdown or Sudoku answer by the rules of the puzzle.
name: puzzle

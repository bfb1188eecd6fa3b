# Generated: 4x4 Sudoku with eight blanks. dataset.path reads d1's files instead.
name: sudoku
kind: sudoku

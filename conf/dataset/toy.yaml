# Generated: sort the digits, so that 3141592= gives 1123459.
name: toy
kind: text

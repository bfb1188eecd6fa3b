# Your own questions: dataset=custom dataset.path=FILE. See docs/data.md.
name: custom

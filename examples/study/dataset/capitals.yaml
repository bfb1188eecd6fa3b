name: capitals
path: ${config_dir:}/capitals.csv
kind: text
columns: {question: country, answer: capital}
held_out: 0.25

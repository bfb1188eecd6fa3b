# OpenMLRL's CoopHumanEval: functions in HumanEval's form that divide well between two authors.
name: coophumaneval
path: OpenMLRL/CoopHumanEval
kind: function
# As published, whatever its only split is called. Training gets the rest.
eval_split: "[:16]"

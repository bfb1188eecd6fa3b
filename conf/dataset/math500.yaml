# MATH-500 (Lightman et al. 2023): 500 of the test problems of MATH.
name: math500
path: HuggingFaceH4/MATH-500
kind: math

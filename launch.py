"""python launch.py -m model=sdar,trado dataset=mbpp"""

from rlx.cli.launch import main

if __name__ == "__main__":
    main()

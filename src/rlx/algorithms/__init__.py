"""What is learnt. Start with policy_gradient.py. How a step is taken is in `rlx.training`."""

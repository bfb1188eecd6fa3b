name: python
function: ${config_dir:}/spelling.py:likeness

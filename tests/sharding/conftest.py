# These need the devices and the settings that test_sharded.py gives them.
collect_ignore = ["on_a_mesh.py", "watching.py"]

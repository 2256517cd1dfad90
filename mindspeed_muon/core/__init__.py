"""The maths and the planning, in plain torch. Nothing here knows of Megatron."""

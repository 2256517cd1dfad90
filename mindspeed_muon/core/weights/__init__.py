"""What each weight of a model is. `parameter_groups` and the Megatron router both ask here, so that they agree."""

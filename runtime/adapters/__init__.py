"""How `runtime.apply` fits a plan to each kind of model."""

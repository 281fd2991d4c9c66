"""The program of each family: `program` appends the ops of its decoder. `Family.program` names the module."""

"""Models, losses and data as a user would write them. They import nothing from jaxlayout."""

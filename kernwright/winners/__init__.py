"""The winners on the devices that Kernwright was measured on: starting points for those and their siblings."""

"""Jobs on plain local processes, with no server and no Ray: what `surefoot verify` runs on."""

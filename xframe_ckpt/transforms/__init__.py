"""From one checkpoint to another. `pipeline.transform` lists the stages."""

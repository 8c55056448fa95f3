"""The third stage: overlap loads with work, by software pipelines and warp specialisation."""

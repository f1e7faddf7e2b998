"""What is wrong with each campaign, on what evidence, and what to change."""

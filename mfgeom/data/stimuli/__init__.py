"""From a table to `Stimuli`, and the gates that check them."""

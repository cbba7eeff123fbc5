"""Learning the coupling from the marginal likelihood of a model of how clients differ."""

"""scikit-learn estimators, coupled through their predictions on a shared unlabelled set."""

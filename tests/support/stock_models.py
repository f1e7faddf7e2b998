"""A user's own models, which a config names."""

from river import base, compose, linear_model, preprocessing


class Recorder(base.Classifier):
    seen = []

    def learn_one(self, x, y):
        self.seen.append(x)

    def predict_proba_one(self, x):
        return {False: 0.9, True: 0.1}


def by_site():
    encoded = compose.Select("site") | preprocessing.OneHotEncoder()
    return (encoded + compose.Select("floor")) | linear_model.LogisticRegression()


BOUNDED = preprocessing.MaxAbsScaler() | linear_model.LogisticRegression()
SCALED = preprocessing.StandardScaler() | linear_model.LogisticRegression()

from layerbook.layers import RecurrentLayer
from tests.cases.case import Case, Fixed

CASES = [
    Case(RecurrentLayer(mode="LSTM", units=4, direction="Both"), (3, 5, 2)),
    Case(RecurrentLayer(mode="GRU", units=4, direction="Reverse", returns="Last"), (3, 5, 2)),
    Case(
        RecurrentLayer(mode="RNN", units=4, returns="All", initial_state=True),
        (3, 5, 2),
        (3, 1, 4),
        Fixed([5, 1, 3]),
    ),
]

from dataclasses import replace
from itertools import permutations

import numpy as np

from online_models.distillation.contributions import AverageRow, contributions, output_contributions
from tests.support.snapshots import Toy, busy_student


def test_contributions_add_up_to_each_output():
    toy = Toy()
    student = busy_student(toy)
    average_row = AverageRow.of(student, toy.slots)
    for row in toy.slots[:100, None]:
        found = output_contributions(student, average_row, row)
        for name, wanted in student.predict(row).items():
            average, parts = found[name]
            np.testing.assert_allclose(average + parts.sum(), wanted, rtol=1e-4)


def test_the_online_models_share_is_each_fields_shapley_value_and_an_unmoved_field_has_none():
    toy = Toy()
    student = busy_student(toy)
    layers = [(0 * weights, 0 * bias) for weights, bias in student.layers]
    student = replace(student, layers=layers, shifts=0 * student.shifts)
    moved, start = [0, 1, 4], toy.slots[:1]
    other = toy.slots[(toy.slots[:, moved] != start[:, moved]).all(axis=1)][0]
    wanted = np.zeros((len(student.layout.fields), 3))
    for order in permutations(moved):
        row = start.copy()
        for column in order:
            before = student.scores(row)[0]
            row[0, column] = other[column]
            wanted[column] += (student.scores(row)[0] - before) / 6
    _, parts = contributions(student, AverageRow.of(student, start), row)
    np.testing.assert_allclose(parts[0], wanted, atol=1e-5)

"""The paper's own figures, in percent. Of its plots, only the values that its text repeats are here."""

from colmlm_hf.evaluation.report.measured import Row

FACTUAL_TASKS = ("triviaqa", "popqa", "simpleqa", "trex", "factscore")
FACTUAL: dict[Row, tuple[float, ...]] = {
    Row(False, "SmolLM2-135M"): (14.7, 18.9, 1.3, 36.1, 9.0),
    Row(False, "SmolLM2-360M"): (25.4, 22.7, 1.4, 45.8, 12.5),
    Row(False, "SmolLM2-360M", rag=True): (52.2, 36.9, 17.9, 86.7),
    Row(False, "SmolLM2-1.7B"): (45.1, 24.0, 2.1, 57.2, 17.5),
    Row(False, "Standard-135M"): (6.4, 15.2, 0.1, 38.2, 10.4),
    Row(False, "Standard-360M"): (7.5, 16.2, 0.3, 46.3, 10.0),
    Row(False, "Standard-360M-FW"): (18.6, 18.9, 1.3, 50.5, 11.9),
    Row(False, "Standard-360M-FW", rag=True): (42.5, 33.9, 15.3, 86.4),
    Row(True, "Rel-LMLM-135M"): (13.4, 27.2, 6.2, 42.9, 23.1),
    Row(True, "Rel-LMLM-360M"): (15.6, 26.6, 5.6, 47.4, 22.9),
    Row(True, "Co-LMLM-135M"): (28.4, 47.3, 18.2, 40.5, 35.0),
    Row(True, "Co-LMLM-135M", "off"): (4.7, 15.4, 1.0, 21.7, 18.0),
    Row(True, "Co-LMLM-135M", "force"): (31.7, 47.2, 19.3, 49.8),
    Row(True, "Co-LMLM-360M"): (31.4, 46.5, 21.2, 47.4, 34.2),
    Row(True, "Co-LMLM-360M", "off"): (6.0, 13.5, 0.7, 27.4, 18.7),
    Row(True, "Co-LMLM-360M", "force"): (33.4, 46.9, 21.5, 53.0),
    Row(True, "Co-LMLM-360M-FW"): (36.9, 50.6, 21.7, 54.5, 33.3),
    Row(True, "Co-LMLM-360M-FW", "off"): (9.2, 17.3, 0.5, 33.3, 16.2),
    Row(True, "Co-LMLM-360M-FW", "force"): (43.3, 53.3, 27.6, 59.3),
    Row(True, "Co-LMLM-360M-FW", rag=True): (48.8, 51.8, 27.8, 86.5),
}
# Table 4: the scores, and the milliseconds that a query takes.
QUERIES = {
    "LMLM-Asker-360M-FW": ((15.4, 43.2, 7.5, 38.5, 25.0), 28.6),
    "Co-LMLM-360M-FW": (FACTUAL[Row(True, "Co-LMLM-360M-FW")], 2.2),
}
# Table 12: CommonsenseQA, HellaSwag, PIQA, Social IQa, ARC Easy, and their average.
NLU = {
    "SmolLM2-135M": (46.3, 42.4, 67.6, 45.6, 66.9, 53.8),
    "SmolLM2-360M": (57.8, 55.9, 72.6, 48.2, 72.7, 61.4),
    "SmolLM2-1.7B": (66.2, 71.6, 78.2, 53.2, 80.1, 69.9),
    "Standard-135M": (27.1, 28.7, 55.9, 40.6, 39.8, 38.4),
    "Standard-360M": (32.0, 31.6, 59.5, 41.4, 44.6, 41.8),
    "Standard-360M-FW": (46.0, 47.3, 69.4, 44.0, 68.4, 55.0),
    "Rel-LMLM-135M": (29.9, 29.6, 57.3, 40.6, 41.0, 39.7),
    "Rel-LMLM-360M": (31.7, 32.9, 59.7, 41.3, 45.0, 42.1),
    "Co-LMLM-135M": (26.7, 29.2, 56.0, 40.2, 40.1, 38.5),
    "Co-LMLM-360M": (29.4, 31.9, 57.1, 40.5, 44.3, 40.6),
    "Co-LMLM-360M-FW": (48.3, 46.9, 68.9, 45.2, 66.1, 55.1),
}
PERPLEXITY_DATA = "Simple English Wikipedia"
PERPLEXITY = {
    "Standard-135M": {"plain": 14.4},
    "Standard-360M": {"plain": 14.0},
    "Co-LMLM-135M": {"dynamic": 11.8},
    "Co-LMLM-360M": {"dynamic": 10.5},
}

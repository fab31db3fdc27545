"""The scores that the terminal and the report show. No TensorFlow, so a finished run can print its result at once."""

# Each score's name in `metrics.finish`, and its title. Of those that a task has, the first is its main one.
TITLES = {
    "accuracy": "accuracy",
    "auc": "AUC",
    "micro_f1": "micro-F1",
    "rmse": "RMSE",
    "ndcg_at_10": "NDCG@10",
    "map": "MAP",
}

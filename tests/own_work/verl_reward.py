"""A reward as it is written for verl's `custom_reward_function`."""


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    score = int(ground_truth) + len(solution_str) + extra_info["index"]
    return {"score": score, "known": data_source == "sums", "pred": solution_str}

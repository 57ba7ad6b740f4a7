"""Trains a model on pairs by the papers' formulas, in a plain torch loop that shares no code.

It takes a model's folder and a JSON file, and prints each step's loss and gradient norm.
"""

import copy
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM


def mean_log_prob(model, tokens, scored):
    tokens, scored = torch.tensor(tokens), torch.tensor(scored)
    log_probs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, tokens[1:, None])[:, 0][scored[1:]].mean()


def train(folder, name, beta, lr, batches):
    policy = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), lr, betas=(0.9, 0.95), weight_decay=0)

    def margin(model, pair):
        return mean_log_prob(model, *pair[0]) - mean_log_prob(model, *pair[1])

    def loss_of(pair):
        if name == "ipo":
            return (margin(policy, pair) - margin(reference, pair) - 1 / (2 * beta)) ** 2
        return -torch.log(torch.sigmoid(beta * margin(policy, pair) - 0.5))

    for batch in batches:
        loss = torch.stack(list(map(loss_of, batch))).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield [loss.item(), norm.item()]


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[2]).read_text())
    print(json.dumps({case["name"]: list(train(sys.argv[1], **case)) for case in cases}))

"""GMM-HM in a plain PyTorch loop, on scikit-learn's digits with 40% of the labels corrupted.

The lines marked # GMM-HM are the only differences from cross-entropy training.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gmmhm_fast import NoiseTracker
from gmmhm_fast.labels import add_noise
from gmmhm_fast.nn import GMMHMHead

torch.manual_seed(0)
digits = load_digits()
images, test_images = (torch.tensor(digits.data).float() / 16).split(1400)
true_labels, test_labels = torch.tensor(digits.target).split(1400)
labels, corrupted_mask, *_ = add_noise(true_labels, "symmetric:0.4", classes=list("0123456789"), seed=0)

backbone = nn.Sequential(nn.Linear(64, 256), nn.ReLU())
head = GMMHMHead(256, 10, estimator="sobol", samples=256)  # GMM-HM
tracker = NoiseTracker(labels)  # GMM-HM
dataset = TensorDataset(images, labels, torch.arange(len(labels)))  # GMM-HM: each image's index
model = nn.Sequential(backbone, head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for _ in range(20):
    for inputs, targets, index in DataLoader(dataset, batch_size=64, shuffle=True):
        loss = head.loss(backbone(inputs), targets, index, tracker)  # GMM-HM
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    tracker.update()  # GMM-HM

accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
detected_count = (tracker.flagged & corrupted_mask).sum()
print(f"test accuracy {accuracy:.1%}")
print(f"flagged {tracker.flagged.sum()} labels, including {detected_count} of {corrupted_mask.sum()} corrupted ones")

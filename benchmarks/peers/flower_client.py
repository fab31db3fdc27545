"""Flower ClientApp. State lives in imported modules: Flower re-pickles the app for every message."""

import functools
import os

import numpy as np
import sparse_client
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@functools.cache
def preload(folder, dim):
    for name in os.listdir(folder):
        if name.endswith(".svm"):
            sparse_client.load(os.path.join(folder, name), dim)


def load(path, config):
    if config["eager"]:  # any client may land on any actor, so each actor holds them all
        preload(os.path.dirname(path), config["dim"])
    return sparse_client.load(path, config["dim"])


@app.query()
def columns(message, context):
    config = message.content["config"]
    arrays = ArrayRecord([load(path, config)[0].astype(np.int32) for path in config["paths"]])
    return Message(RecordDict({"arrays": arrays}), reply_to=message)


@app.train()
def train(message, context):
    config, (model,) = message.content["config"], message.content["arrays"].to_numpy_ndarrays()
    client = load(config["path"], config)
    if config["sliced"]:  # the server sent only this client's columns
        client = (np.arange(len(model)), *client[1:])
    cols, delta, n = sparse_client.train(client, model, config["lr"])
    if config["sparse"]:
        arrays = [delta] if config["sliced"] else [delta, cols.astype(np.int32)]
    else:
        model[cols] += delta
        arrays = [model]
    reply = RecordDict({"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": n})})
    return Message(reply, reply_to=message)

apiVersion: v2
name: dvfsd
description: Saves energy on NVIDIA GPUs by lowering clocks within a slowdown budget
version: "0.2.0"
appVersion: "0.2.0"

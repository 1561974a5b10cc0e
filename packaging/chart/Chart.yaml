apiVersion: v2
name: dvfsd
description: Saves energy on NVIDIA GPUs by lowering clocks within a slowdown budget
version: 0.1.0
appVersion: "0.1.0"

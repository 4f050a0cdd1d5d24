apiVersion: v2
name: surefoot
description: Elastic PyTorch training on an autoscaling Ray cluster. Needs the KubeRay operator.
type: application
version: 0.1.0
appVersion: 0.1.0

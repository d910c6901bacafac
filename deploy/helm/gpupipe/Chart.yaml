apiVersion: v2
name: gpupipe
description: A metrics pipeline for GPU fleets, with an agent on each node and a tier of gateways
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

apiVersion: v2
name: tusk
description: Versioned data pipelines that run only what changed
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"

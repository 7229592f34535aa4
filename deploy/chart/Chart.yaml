apiVersion: v2
name: imgverify
description: Verifies the container images on every node, and can repair them
type: application
version: 0.1.0
appVersion: 0.1.0

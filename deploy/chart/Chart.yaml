apiVersion: v2
name: imgverify
description: Verifies the container images on every node, and can repair them
type: application
version: 0.2.0
appVersion: 0.2.0

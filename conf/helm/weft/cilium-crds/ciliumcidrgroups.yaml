apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ciliumcidrgroups.cilium.io
spec:
  group: cilium.io
  scope: Cluster
  names:
    kind: CiliumCIDRGroup
    plural: ciliumcidrgroups
    shortNames: [ccg]
  versions:
    - name: v2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [externalCIDRs]
              properties:
                externalCIDRs: {type: array, items: {type: string, format: cidr}}

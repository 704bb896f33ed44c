apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ciliumnetworkpolicies.cilium.io
spec:
  group: cilium.io
  scope: Namespaced
  names:
    kind: CiliumNetworkPolicy
    plural: ciliumnetworkpolicies
    shortNames: [cnp]
  versions:
    - name: v2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            # Weft checks the rest, and reports what it cannot read.
            spec: &rule
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                endpointSelector: {type: object, x-kubernetes-preserve-unknown-fields: true}
                nodeSelector: {type: object, x-kubernetes-preserve-unknown-fields: true}
              oneOf: [{required: [endpointSelector]}, {required: [nodeSelector]}]
            specs: {type: array, items: *rule}

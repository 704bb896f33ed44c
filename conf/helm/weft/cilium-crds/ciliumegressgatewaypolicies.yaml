apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: ciliumegressgatewaypolicies.cilium.io
spec:
  group: cilium.io
  scope: Cluster
  names:
    kind: CiliumEgressGatewayPolicy
    plural: ciliumegressgatewaypolicies
    shortNames: [cegp]
  versions:
    - name: v2
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selectors, destinationCIDRs]
              properties:
                selectors:
                  type: array
                  items:
                    type: object
                    anyOf: [{required: [podSelector]}, {required: [namespaceSelector]}]
                    properties:
                      podSelector: &selector
                        type: object
                        properties:
                          matchLabels: {type: object, additionalProperties: {type: string}}
                          matchExpressions:
                            type: array
                            items:
                              type: object
                              required: [key, operator]
                              properties:
                                key: {type: string}
                                operator: {type: string, enum: [In, NotIn, Exists, DoesNotExist]}
                                values: {type: array, items: {type: string}}
                      namespaceSelector: *selector
                      nodeSelector: *selector
                destinationCIDRs: &ranges {type: array, items: {type: string, format: cidr}}
                excludedCIDRs: *ranges
                egressGateway: &gateway
                  type: object
                  required: [nodeSelector]
                  properties:
                    nodeSelector: *selector
                    egressIP: {type: string}
                    interface: {type: string}
                egressGateways: {type: array, maxItems: 64, items: *gateway}

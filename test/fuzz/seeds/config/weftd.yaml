nodeName: node1
podCIDRs: [10.244.0.0/16, "fd00:244::/56"]
uplinks: [eth0]
log:
  level: debug
tunnel.port: 4789
apiSilenceTimeout: 2m
policy: {reject: true}

{{/* Takes a component's name. No selector can match another component's pods. */}}
{{- define "weft.selector" -}}
app.kubernetes.io/name: weft
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/*
Takes an image's values, and the chart's own repository, tag and digest for it. Those are kept out
of values.yaml, because `helm upgrade --reuse-values` puts the old chart's in its place.
*/}}
{{- define "weft.imageFields" -}}
{{- $image := index . 0 -}}
{{- $own := index . 1 -}}
{{- $repository := $image.repository | default $own.repository | required "set image.repository to where you pushed the image" -}}
{{- $version := ternary $own $image (empty (or $image.digest $image.tag)) -}}
{{- if $version.digest -}}
image: {{ printf "%s@%s" $repository $version.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $repository $version.tag | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* Release 0.1.0 had its images in values.yaml, where they look just like a user's choice. */}}
{{- define "weft.refuseOldImage" -}}
{{- if not (hasKey .Values "valuesFormat") -}}
{{- fail "--reuse-values would keep the images of the old release: use --reset-then-reuse-values" -}}
{{- end -}}
{{- end }}

{{/* `make push` adds the annotations to the chart that it publishes. */}}
{{- define "weft.image" -}}
{{- if .Values.image.digest }}{{ include "weft.refuseOldImage" . }}{{ end -}}
{{- $own := dict "tag" .Chart.AppVersion -}}
{{- $_ := set $own "repository" (index .Chart.Annotations "weft.io/image-repository") -}}
{{- $_ := set $own "digest" (index .Chart.Annotations "weft.io/image-digest") -}}
{{ include "weft.imageFields" (list .Values.image $own) }}
{{- end }}

{{/* Another minor version of Traefik may need other kinds in weft.gatewayAPI, and other rights. */}}
{{- define "weft.ingressImage" -}}
{{- if eq .Values.ingress.image.tag "v3.7.1" }}{{ include "weft.refuseOldImage" . }}{{ end -}}
{{ include "weft.imageFields" (list .Values.ingress.image (dict "repository" "traefik" "tag" "v3.7.23")) }}
{{- end }}

{{- define "weft.pullSecrets" -}}
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Quotes text for a container's arguments or environment, where $(NAME) would be expanded. */}}
{{- define "weft.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{- define "weft.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "weft.plainRoot" -}}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
  seLinuxOptions: {type: spc_t}
{{- end }}

{{/*
What lets a pod start on a NotReady node, with no pod network and no cluster DNS. Takes `Values`,
and as `network` the label that its nodes must have during a move from another plugin.
*/}}
{{- define "weft.nodePod" -}}
hostNetwork: true
dnsPolicy: Default
priorityClassName: {{ quote .Values.agent.priorityClassName }}
{{- $label := ternary (dict "weft.io/network" .network) dict (and (dig "migration" "enabled" false .Values.config) (not .Values.uninstall)) }}
nodeSelector: {{ merge $label .Values.agent.nodeSelector | toJson }}
tolerations: {{ toJson .Values.agent.tolerations }}
{{- with .Values.agent.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{ include "weft.pullSecrets" . }}
{{- end }}

{{/*
Release 0.1.0 ignored Cilium's policies, and its role could not read CIDR groups. An upgrade from it
makes any such policies dry runs on every node. The role's annotation carries that on to later
upgrades, until config.policy.cilium is set or the policies are gone.
*/}}
{{- define "weft.hasCiliumLeftovers" -}}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "weft" -}}
{{- if and $role (eq (dig "policy" "cilium" "auto" .Values.config) "auto") -}}
{{- if or (not (contains "ciliumcidrgroups" (toJson $role.rules))) (dig "metadata" "annotations" "weft.io/cilium-leftovers" "" $role) -}}
{{- $found := false -}}
{{- range list "CiliumNetworkPolicy" "CiliumClusterwideNetworkPolicy" -}}
{{- if $.Capabilities.APIVersions.Has (print "cilium.io/v2/" .) -}}
{{- if (lookup "cilium.io/v2" . "" "").items }}{{ $found = true }}{{ end -}}
{{- end -}}
{{- end -}}
{{- if $found }}true{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Likewise for egress gateway policies, which stay ignored until egressGateway.enabled is set. */}}
{{- define "weft.hasEgressLeftovers" -}}
{{- $role := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "weft" -}}
{{- if and $role (not (hasKey (dig "egressGateway" dict .Values.config) "enabled")) (.Capabilities.APIVersions.Has "cilium.io/v2/CiliumEgressGatewayPolicy") -}}
{{- if or (not (contains "ciliumegressgatewaypolicies" (toJson $role.rules))) (dig "metadata" "annotations" "weft.io/egress-leftovers" "" $role) -}}
{{- if (lookup "cilium.io/v2" "CiliumEgressGatewayPolicy" "" "").items }}true{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* With a managed identity, IMDS gives whoever asks a token that changes the nodes' VMs. */}}
{{- define "weft.config" -}}
{{- $config := dict "podCIDRs" .Values.podCIDRs -}}
{{- if eq (toString .Values.encryption) "wireguard" }}{{ $_ := set $config "encryption" "wireguard" }}{{ end -}}
{{- with .Values.mtu }}{{ $_ := set $config "mtu" (int .) }}{{ end -}}
{{- with .Values.apiServer }}{{ $_ := set $config "apiServer" . }}{{ end -}}
{{- if and .Values.azure.enabled (eq .Values.azure.identity "managed") -}}
{{- $_ := set $config "policy" (dict "blockIMDS" true "imdsExemptNamespaces" list) -}}
{{- end -}}
{{- if (.Values.apiRelay).enabled -}}
{{- $_ := set $config "apiRelay" (dict "tokenFile" "/run/api-relay/token") -}}
{{- end -}}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) -}}
{{- if include "weft.hasCiliumLeftovers" . -}}
{{- $config = mergeOverwrite $config (dict "policy" (dict "cilium" "audit")) -}}
{{- end -}}
{{- if include "weft.hasEgressLeftovers" . -}}
{{- $_ := set $config "egressGateway" (dict "enabled" false) -}}
{{- end -}}
{{ toJson $config }}
{{- end }}

{{/* Takes the agent's settings. Gives those that every node must share, with their defaults. */}}
{{- define "weft.clusterWide" -}}
ipam: {{ dig "ipam" "overlay" . | quote }}
namespace: {{ dig "namespace" "" . | quote }}
tunnel.port: {{ dig "tunnel" "port" 8472 . | quote }}
blockSize.ipv4: {{ dig "blockSize" "ipv4" 24 . | quote }}
blockSize.ipv6: {{ dig "blockSize" "ipv6" 120 . | quote }}
{{- end }}

{{/* Takes the agent's settings. A node in transition can reach both of the other kinds. */}}
{{- define "weft.encryptionStage" -}}
{{- if ne (dig "encryption" "off" . | toString) "wireguard" }}off
{{- else if dig "wireguard" "transition" false . }}transition
{{- else }}required{{ end -}}
{{- end }}

{{/* Takes new settings, and a pod or its template. Says what they cannot share, if anything. */}}
{{- define "weft.conflict" -}}
{{- $config := index . 0 -}}
{{- $conflict := "" -}}
{{- with dig "metadata" "annotations" "weft.io/config" "{}" (index . 1) | fromYaml -}}
{{- $new := include "weft.clusterWide" $config | fromYaml -}}
{{- range ternary (dig "podCIDRs" list .) list (eq $new.ipam "overlay") -}}
{{- if not (has . $config.podCIDRs) }}{{ $conflict = printf "podCIDRs cannot lose %s" . }}{{ end -}}
{{- end -}}
{{- $stages := list (include "weft.encryptionStage" .) (include "weft.encryptionStage" $config) -}}
{{- if and (has "off" $stages) (has "required" $stages) -}}
{{- $conflict = "without the step of config.wireguard.transition in docs/guides/encryption.md, encryption cannot change" -}}
{{- end -}}
{{- range $key, $old := include "weft.clusterWide" . | fromYaml -}}
{{- if ne $old (get $new $key) }}{{ $conflict = printf "config.%s cannot change from %q to %q" $key $old (get $new $key) }}{{ end -}}
{{- end -}}
{{- end -}}
{{ $conflict }}
{{- end }}

{{/*
`weftd --check` refuses the same on each node, for tools that cannot look at the cluster. The
DaemonSet may hold the mistake that is being mended, so the Ready agents decide. They are listed
only if need be, because a large cluster has many pods.
*/}}
{{- define "weft.refuseChanges" -}}
{{- $config := include "weft.config" . | fromJson -}}
{{- $set := lookup "apps/v1" "DaemonSet" .Release.Namespace "weft" -}}
{{- if include "weft.conflict" (list $config (dig "spec" "template" dict $set)) -}}
{{- $conflicts := list -}}
{{- range $pod := (lookup "v1" "Pod" .Release.Namespace "").items -}}
{{- $labels := dig "metadata" "labels" dict $pod -}}
{{- if and (eq (get $labels "app.kubernetes.io/name") "weft") (eq (get $labels "app.kubernetes.io/component") "agent") -}}
{{- range dig "status" "conditions" list $pod -}}
{{- if and (eq .type "Ready") (eq .status "True") -}}
{{- $conflicts = append $conflicts (include "weft.conflict" (list $config $pod)) | uniq -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and $conflicts (not (has "" $conflicts)) -}}
{{- fail (print (first $conflicts) " in a rollout: nodes that disagree on it cannot reach each other's pods. See \"Settings that every node must share\" in docs/guides/upgrade.md") -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "weft.ipFamilyPolicy" -}}
{{- $ranges := join "," .Values.podCIDRs -}}
{{ ternary "PreferDualStack" "SingleStack" (and (contains ":" $ranges) (contains "." $ranges)) }}
{{- end }}

{{- define "weft.metricsAddress" -}}
{{ dig "metrics" "address" ":9760" .Values.config }}
{{- end }}

{{- define "weft.metricsPort" -}}
{{- $port := regexFind "[0-9]+$" (include "weft.metricsAddress" .) -}}
{{ required "config.metrics.address needs a port: the agent's probes use it" $port }}
{{- end }}

{{/* Takes the chart's context and a path. */}}
{{- define "weft.probe" -}}
{{- $host := regexReplaceAll ":[0-9]+$" (include "weft.metricsAddress" (index . 0)) "" | trimAll "[]" -}}
httpGet:
  {{- if not (has $host (list "" "0.0.0.0" "::")) }}
  host: {{ quote $host }}
  {{- end }}
  port: {{ include "weft.metricsPort" (index . 0) }}
  path: {{ index . 1 }}
timeoutSeconds: 5
{{- end }}

{{/* Traefik 3.7 watches each of these, and serves no Gateway at all while one is missing. */}}
{{- define "weft.missingGatewayKinds" -}}
{{- $missing := list -}}
{{- range list "v1/BackendTLSPolicy" "v1/Gateway" "v1/GatewayClass" "v1/GRPCRoute" "v1/HTTPRoute" "v1/TLSRoute" "v1beta1/ReferenceGrant" -}}
{{- if not ($.Capabilities.APIVersions.Has (print "gateway.networking.k8s.io/" .)) -}}
{{- $missing = append $missing . -}}
{{- end -}}
{{- end -}}
{{ join ", " $missing }}
{{- end }}

{{- define "weft.gatewayAPI" -}}
{{- if eq (toString .Values.ingress.gatewayAPI) "auto" -}}
{{- if not (include "weft.missingGatewayKinds" .) }}true{{ end -}}
{{- else if .Values.ingress.gatewayAPI }}true{{ end -}}
{{- end }}

{{/* Takes a weight. What fails is kept until the next run, to be looked at. */}}
{{- define "weft.testHook" -}}
helm.sh/hook: test
helm.sh/hook-weight: {{ quote . }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

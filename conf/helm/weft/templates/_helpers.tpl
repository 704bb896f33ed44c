{{/* Takes a component's name. No selector can match another component's pods. */}}
{{- define "weft.selector" -}}
app.kubernetes.io/name: weft
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes an image's values and its default tag. */}}
{{- define "weft.imageFields" -}}
{{- $image := index . 0 -}}
{{- $repository := required "set image.repository to where you pushed the image" $image.repository -}}
{{- if $image.digest -}}
image: {{ printf "%s@%s" $repository $image.digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $repository ($image.tag | default (index . 1)) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "weft.image" -}}
{{ include "weft.imageFields" (list .Values.image .Chart.AppVersion) }}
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

{{/* What lets a pod start on a NotReady node, with no pod network and no cluster DNS. */}}
{{- define "weft.nodePod" -}}
hostNetwork: true
dnsPolicy: Default
priorityClassName: {{ quote .Values.agent.priorityClassName }}
nodeSelector: {{ toJson .Values.agent.nodeSelector }}
tolerations: {{ toJson .Values.agent.tolerations }}
{{- with .Values.agent.affinity }}
affinity: {{ toJson . }}
{{- end }}
{{ include "weft.pullSecrets" . }}
{{- end }}

{{- define "weft.config" -}}
{{- $config := dict "podCIDRs" .Values.podCIDRs -}}
{{- with .Values.apiServer }}{{ $_ := set $config "apiServer" . }}{{ end -}}
{{ merge $config .Values.config | toJson }}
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

{{- define "weft.gatewayAPI" -}}
{{- if eq (toString .Values.ingress.gatewayAPI) "auto" -}}
{{- if .Capabilities.APIVersions.Has "gateway.networking.k8s.io/v1/GatewayClass" }}true{{ end -}}
{{- else if .Values.ingress.gatewayAPI }}true{{ end -}}
{{- end }}

{{/* Takes a weight. What fails is kept until the next run, to be looked at. */}}
{{- define "weft.testHook" -}}
helm.sh/hook: test
helm.sh/hook-weight: {{ quote . }}
helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

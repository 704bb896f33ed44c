{{- /*
Each file of cilium-crds/ is rendered only while the cluster lacks its kind. Deleting a definition
would delete its objects, so the annotations keep it once it has left the release.
*/}}
{{- if and .Values.ciliumCRDs (not .Values.uninstall) }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- range $path, $_ := .Files.Glob "cilium-crds/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $served := $.Capabilities.APIVersions.Has (print "cilium.io/v2/" $crd.spec.names.kind) }}
{{- if not (or $served (lookup $crd.apiVersion $crd.kind "" $crd.metadata.name)) }}
{{- $_ := set $crd.metadata "annotations" $keep }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}

# The web page and the API. It only reads, so any number can run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: itemstream-serve
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: itemstream-serve }
  template:
    metadata:
      labels: { app.kubernetes.io/name: itemstream-serve }
    spec:
      automountServiceAccountToken: false
      # Their variables would start with ITEMSTREAM_, like settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: serve
          image: itemstream
          args: [serve, --http, "0.0.0.0:8080"]
          env:
            - { name: ITEMSTREAM_CONFIG, value: /etc/itemstream/itemstream.toml }
            - name: ITEMSTREAM_TOKEN
              valueFrom:
                secretKeyRef: { name: itemstream-serve, key: token }
          envFrom:
            - secretRef: { name: itemstream-kafka }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # It holds the state of all partitions.
            requests: { cpu: 500m, memory: 1Gi }
            limits: { memory: 2Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/itemstream, readOnly: true }
      volumes:
        - name: config
          configMap: { name: itemstream }
---
apiVersion: v1
kind: Service
metadata:
  name: itemstream-serve
spec:
  selector: { app.kubernetes.io/name: itemstream-serve }
  ports:
    - { name: http, port: 8080, targetPort: http }

import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.InvalidRequestException;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Refuses topic settings as a managed service does. The start of the topic's name says which. */
public class ManagedPolicy implements CreateTopicPolicy {
    private static final Set<String> SERVERLESS_KEYS =
            Set.of("cleanup.policy", "max.message.bytes", "message.timestamp.type", "retention.bytes", "retention.ms");

    public void validate(RequestMetadata request) {
        String topic = request.topic();
        request.configs().forEach((key, value) -> {
            String refusal = key + "=" + value + " is not allowed";
            if (topic.startsWith("confluent") && key.equals("segment.bytes") && Long.parseLong(value) < 52_428_800)
                throw new PolicyViolationException(refusal);
            if (topic.startsWith("express") && key.equals("segment.bytes"))
                throw new InvalidRequestException(refusal);
            if (topic.startsWith("serverless") && !SERVERLESS_KEYS.contains(key))
                throw new InvalidConfigurationException(refusal);
            if (topic.startsWith("strict") && !key.equals("cleanup.policy"))
                throw new PolicyViolationException(refusal);
            if (topic.startsWith("uncompacted") && value.equals("compact"))
                throw new PolicyViolationException(refusal);
        });
    }

    public void configure(Map<String, ?> configs) {}

    public void close() {}
}

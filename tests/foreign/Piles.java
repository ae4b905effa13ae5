import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Collection;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.cli.ConnectStandalone;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.sink.SinkConnector;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.sink.SinkTask;
import org.apache.kafka.connect.util.FutureCallback;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.core.DefaultKafkaProducerFactory;
import org.springframework.kafka.core.KafkaTemplate;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.DeadLetterPublishingRecoverer;
import org.springframework.kafka.listener.DefaultErrorHandler;
import org.springframework.kafka.listener.KafkaMessageListenerContainer;
import org.springframework.kafka.listener.MessageListener;
import org.springframework.util.backoff.FixedBackOff;

/**
 * Has Spring Kafka and Kafka Connect dead-letter what is not JSON, each in its own way, until killed.
 * Its arguments are the brokers, the source topic and a file for Connect's offsets.
 */
public final class Piles {
  private Piles() {}

  public static void main(String[] arguments) throws Exception {
    spring(arguments[0], arguments[1]);
    connect(arguments[0], arguments[1], arguments[2]);
  }

  private static void spring(String brokers, String topic) {
    Map<String, Object> settings =
        Map.of("bootstrap.servers", brokers, "group.id", topic + "-spring", "auto.offset.reset", "earliest");
    var properties = new ContainerProperties(topic);
    properties.setMessageListener((MessageListener<byte[], byte[]>) record -> {
      try {
        new ObjectMapper().readTree(record.value());
      } catch (IOException e) {
        throw new UncheckedIOException(e);
      }
    });
    var container = new KafkaMessageListenerContainer<>(
        new DefaultKafkaConsumerFactory<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer()),
        properties);
    var template = new KafkaTemplate<>(
        new DefaultKafkaProducerFactory<>(settings, new ByteArraySerializer(), new ByteArraySerializer()));
    var recoverer =
        new DeadLetterPublishingRecoverer(template, (record, cause) -> new TopicPartition(topic + "-dlt", 0));
    container.setCommonErrorHandler(new DefaultErrorHandler(recoverer, new FixedBackOff(0, 0)));
    container.start();
  }

  private static void connect(String brokers, String topic, String offsets) throws Exception {
    var connect = new ConnectStandalone().startConnect(new HashMap<>(Map.of(
        "bootstrap.servers", brokers,
        "listeners", "http://127.0.0.1:0",
        "plugin.discovery", "only_scan",
        "offset.storage.file.filename", offsets,
        "key.converter", "org.apache.kafka.connect.converters.ByteArrayConverter",
        "header.converter", "org.apache.kafka.connect.converters.ByteArrayConverter",
        "value.converter", "org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable", "false")));
    var connector = Map.of(
        "name", topic,
        "connector.class", Discarding.class.getName(),
        "topics", topic,
        "errors.tolerance", "all",
        "errors.deadletterqueue.topic.name", topic + "-errors",
        "errors.deadletterqueue.context.headers.enable", "true");
    var created = new FutureCallback<Object>();
    connect.herder().putConnectorConfig(topic, connector, false, created::onCompletion);
    created.get();
  }

  /** A sink that takes whatever its converter can read. */
  public static final class Discarding extends SinkConnector {
    @Override public String version() { return "1"; }
    @Override public void start(Map<String, String> settings) {}
    @Override public void stop() {}
    @Override public Class<? extends Task> taskClass() { return DiscardingTask.class; }
    @Override public List<Map<String, String>> taskConfigs(int most) { return List.of(Map.of()); }
    @Override public ConfigDef config() { return new ConfigDef(); }
  }

  /** Its task. */
  public static final class DiscardingTask extends SinkTask {
    @Override public String version() { return "1"; }
    @Override public void start(Map<String, String> settings) {}
    @Override public void stop() {}
    @Override public void put(Collection<SinkRecord> records) {}
  }
}

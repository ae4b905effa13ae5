import java.util.Map;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.springframework.kafka.core.DefaultKafkaConsumerFactory;
import org.springframework.kafka.listener.ContainerProperties;
import org.springframework.kafka.listener.KafkaMessageListenerContainer;
import org.springframework.kafka.listener.MessageListener;

/**
 * A Spring Kafka consumer with default settings, which prints each record's partition and offset
 * until it is told to end. Its arguments are the brokers, the topic and the group.
 */
public final class Incumbent {
  private Incumbent() {}

  public static void main(String[] arguments) {
    Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0], "group.id", arguments[2],
        "auto.offset.reset", "earliest", "max.poll.records", "20");
    var properties = new ContainerProperties(arguments[1]);
    properties.setMessageListener((MessageListener<String, String>) record -> {
      System.out.println(record.partition() + " " + record.offset());
    });
    var container = new KafkaMessageListenerContainer<>(
        new DefaultKafkaConsumerFactory<>(settings, new StringDeserializer(), new StringDeserializer()),
        properties);
    Runtime.getRuntime().addShutdownHook(new Thread(container::stop));
    container.start();
  }
}
